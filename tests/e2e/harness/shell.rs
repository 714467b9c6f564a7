use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use super::{Outcome, Scene, as_user};

const END: &str = "\u{1}exit ";

/// A shell in a session of its own, like another terminal. The session ends when this is dropped.
pub struct Shell {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    /// As the user of the calling thread.
    pub fn new(scene: &Scene) -> Self {
        let mut child =
            scene.command("setsid").arg("bash").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut shell = Self { output: BufReader::new(child.stdout.take().unwrap()), child };
        shell.ok("true");
        shell
    }

    pub fn of(user: u32, scene: &Scene) -> Self {
        as_user(user, || Self::new(scene))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Starts a command. [`Shell::finish`] waits for it.
    pub fn start(&mut self, command: impl AsRef<str>) {
        let line = format!("{{ {}\n}} 2>&1 </dev/null; echo \"{END}$?\"\n", command.as_ref());
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn finish(&mut self) -> Outcome {
        let mut bytes = Vec::new();
        loop {
            assert_ne!(self.output.read_until(b'\n', &mut bytes).unwrap(), 0, "the shell has exited");
            if let Some((text, code)) = String::from_utf8_lossy(&bytes).split_once(END) {
                return Outcome { code: code.trim().parse().unwrap(), text: text.into() };
            }
        }
    }

    pub fn sh(&mut self, command: impl AsRef<str>) -> Outcome {
        self.start(command);
        self.finish()
    }

    #[track_caller]
    pub fn ok(&mut self, command: impl AsRef<str>) -> String {
        self.sh(command).ok()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // Its background jobs are in its process group.
        let _ = rustix::process::kill_process_group(
            rustix::process::Pid::from_child(&self.child),
            rustix::process::Signal::KILL,
        );
        let _ = self.child.wait();
    }
}
