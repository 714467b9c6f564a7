//! A private system bus, and a stand-in for logind on it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, PipeReader};
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use zbus::{Connection, Message, MessageStream, ObjectPath, Variant};

use crate::harness::Scene;

const BUS: Option<&str> = Some("org.freedesktop.DBus");
const BUS_PATH: &str = "/org/freedesktop/DBus";
const SERVICE: &str = "org.freedesktop.login1";
const ROOT: &str = "/org/freedesktop/login1";
const SESSION: &str = "org.freedesktop.login1.Session";

pub struct Bus {
    pub address: String,
    daemon: Child,
}

impl Bus {
    pub fn start(scene: &Scene) -> Self {
        let address = format!("unix:path={}", scene.path("bus").display());
        let policy = r#"<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>"#;
        let config =
            format!(r#"<busconfig><listen>{address}</listen><policy context="default">{policy}</policy></busconfig>"#);
        std::fs::write(scene.path("bus.conf"), config).unwrap();
        let mut command = scene.command("dbus-daemon");
        let command = command.args(["--config-file=bus.conf", "--nofork", "--print-address"]);
        let mut daemon = command.stdout(Stdio::piped()).spawn().unwrap();
        // It prints once it listens.
        BufReader::new(daemon.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        Self { address, daemon }
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}

/// Each user has one session, which is named after the user's id.
pub struct Logind {
    connection: Connection,
    runtime: Handle,
    inhibitors: mpsc::Receiver<PipeReader>,
    _running: oneshot::Sender<()>,
}

impl Logind {
    pub fn start(bus: &Bus) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (connection, mut calls) = runtime.block_on(async {
            let connection = connect(bus).await;
            let calls = MessageStream::from(&connection);
            connection.call_method(BUS, BUS_PATH, BUS, "RequestName", &(SERVICE, 0u32)).await.unwrap();
            (connection, calls)
        });
        let ((taken, inhibitors), (_running, dropped)) = (mpsc::channel(), oneshot::channel());
        let logind = Self { connection: connection.clone(), runtime: runtime.handle().clone(), inhibitors, _running };
        std::thread::spawn(move || {
            runtime.spawn(async move {
                while let Some(Ok(call)) = calls.next().await {
                    answer(&connection, &call, &taken).await;
                }
            });
            runtime.block_on(dropped)
        });
        logind
    }

    /// The next inhibitor that is taken. It reads as ended once its holder has let go.
    pub fn inhibitor(&self) -> PipeReader {
        self.inhibitors.recv_timeout(Duration::from_secs(30)).expect("no inhibitor was taken")
    }

    pub fn prepare_for_sleep(&self, starts: bool) {
        let manager = "org.freedesktop.login1.Manager";
        self.runtime
            .block_on(self.connection.emit_signal(None::<&str>, ROOT, manager, "PrepareForSleep", &starts))
            .unwrap();
    }

    pub fn lock_session(&self, user: u32) {
        let path = format!("{ROOT}/session/{user}");
        self.runtime.block_on(self.connection.emit_signal(None::<&str>, path, SESSION, "Lock", &())).unwrap();
    }

    pub fn set_locked_hint(&self, user: u32, locked: bool) {
        let change = (SESSION, HashMap::from([("LockedHint", Variant::from(locked))]), Vec::<String>::new());
        let (path, properties) = (format!("{ROOT}/session/{user}"), "org.freedesktop.DBus.Properties");
        self.runtime
            .block_on(self.connection.emit_signal(None::<&str>, path, properties, "PropertiesChanged", &change))
            .unwrap();
    }

    /// What a program that is not logind can send: a signal addressed to each connection.
    pub fn lock_session_as_a_stranger(&self, bus: &Bus, user: u32) {
        self.runtime.block_on(async {
            let stranger = connect(bus).await;
            let list = || stranger.call_method(BUS, BUS_PATH, BUS, "ListNames", &());
            let names: Vec<String> = list().await.unwrap().body().deserialize().unwrap();
            for name in names.iter().filter(|name| name.starts_with(':')) {
                stranger
                    .emit_signal(Some(&**name), format!("{ROOT}/session/{user}"), SESSION, "Lock", &())
                    .await
                    .unwrap();
            }
            // Its answer shows that the bus has passed them on.
            list().await.unwrap();
        });
    }

    /// Returns once a mount that follows sleep has dealt with every earlier signal: it takes an inhibitor on waking.
    pub fn settle(&self) {
        self.prepare_for_sleep(false);
        self.inhibitor();
    }
}

async fn connect(bus: &Bus) -> Connection {
    zbus::connection::Builder::address(&*bus.address).build().await.unwrap()
}

async fn answer(connection: &Connection, call: &Message, taken: &mpsc::Sender<PipeReader>) {
    let header = call.header();
    match header.member().map(|name| name.as_str()) {
        Some("Inhibit") => {
            let (what, _, _, mode): (String, String, String, String) = call.body().deserialize().unwrap();
            assert_eq!((&*what, &*mode), ("sleep", "delay"));
            let (ours, theirs) = std::io::pipe().unwrap();
            connection.reply(&header, &zbus::OwnedFd::from(OwnedFd::from(theirs))).await.unwrap();
            taken.send(ours).unwrap();
        }
        Some("Get") => {
            assert_eq!(call.body().deserialize::<(String, String)>().unwrap(), (SESSION.into(), "User".into()));
            let user: u32 = header.path().unwrap().rsplit('/').next().unwrap().parse().unwrap();
            let path = ObjectPath::try_from(format!("{ROOT}/user/_{user}")).unwrap();
            connection.reply(&header, &Variant::from((user, path))).await.unwrap();
        }
        _ => {}
    }
}
