//! The daemon's log: standard error in the foreground, syslog in the background.

use std::io::Write;
use std::os::unix::net::UnixDatagram;

use log::{Level, LevelFilter, Log, Metadata, Record};

enum Logger {
    Stderr,
    Syslog(UnixDatagram),
}

impl Log for Logger {
    /// fuser's messages can quote plain names.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("cryptfs")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        // A log that cannot be written must not stop the file system.
        let _ = match self {
            Logger::Stderr => writeln!(std::io::stderr(), "cryptfs: {}", record.args()),
            Logger::Syslog(socket) => {
                let severity = if record.level() <= Level::Warn { libc::LOG_WARNING } else { libc::LOG_INFO };
                let line = format!("<{}>cryptfs[{}]: {}", libc::LOG_USER | severity, std::process::id(), record.args());
                socket.send_to(line.as_bytes(), "/dev/log").map(drop)
            }
        };
    }

    fn flush(&self) {}
}

pub fn start(background: bool) -> anyhow::Result<()> {
    let logger = if background {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        Logger::Syslog(socket)
    } else {
        Logger::Stderr
    };
    log::set_boxed_logger(Box::new(logger))?;
    log::set_max_level(LevelFilter::Info);
    Ok(())
}
