//! Locking when the machine sleeps or the screen locks, as logind announces them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use zbus::message::Type;
use zbus::{Connection, MatchRule, Message, MessageStream, OwnedFd, OwnedObjectPath, OwnedVariant};

use super::fs::Mount;

const SERVICE: &str = "org.freedesktop.login1";
const MANAGER_PATH: &str = "/org/freedesktop/login1";
const MANAGER: &str = "org.freedesktop.login1.Manager";
const SESSION: &str = "org.freedesktop.login1.Session";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LockOn {
    /// Before the machine suspends or hibernates
    Sleep,
    /// When the user's screen locks
    Screen,
}

pub struct Logind {
    bus: Connection,
    signals: MessageStream,
    events: Vec<LockOn>,
    /// While this is open, logind delays sleep.
    inhibitor: Option<OwnedFd>,
}

impl Logind {
    pub async fn connect(events: &[LockOn]) -> Result<Option<Self>> {
        if events.is_empty() {
            return Ok(None);
        }
        let connect = async {
            let bus = Connection::system().await?;
            let rule =
                MatchRule::builder().msg_type(Type::Signal).sender(SERVICE).path_namespace(MANAGER_PATH).build()?;
            let signals = MessageStream::for_match_rule(rule, &bus, None).await?;
            let mut logind = Self { bus, signals, events: events.into(), inhibitor: None };
            logind.owner().await?;
            logind.inhibit().await?;
            anyhow::Ok(logind)
        };
        let connected = tokio::time::timeout(PATIENCE, connect).await.map_err(anyhow::Error::from).flatten();
        let unreachable = |error| anyhow!("--lock-on needs logind on the system bus ({error}). Use --idle instead");
        connected.map(Some).map_err(unreachable)
    }

    /// logind's unique name on the bus.
    async fn owner(&self) -> Result<String> {
        let bus = Some("org.freedesktop.DBus");
        Ok(self
            .bus
            .call_method(bus, "/org/freedesktop/DBus", bus, "GetNameOwner", &SERVICE)
            .await?
            .body()
            .deserialize()?)
    }

    async fn inhibit(&mut self) -> Result<()> {
        if self.events.contains(&LockOn::Sleep) {
            let request = ("sleep", "cryptfs", "Wiping keys from memory", "delay");
            let reply = self.bus.call_method(Some(SERVICE), MANAGER_PATH, Some(MANAGER), "Inhibit", &request).await?;
            self.inhibitor = Some(reply.body().deserialize()?);
        }
        Ok(())
    }

    pub async fn follow(mut self, mount: Arc<Mount>) {
        while let Some(Ok(signal)) = self.signals.next().await {
            if let Err(error) = self.react(&signal, &mount).await {
                log::warn!("logind: {error:#}");
            }
        }
        log::warn!("the system bus has gone, so sleep and the screen lock can no longer be followed; locking now");
        mount.expire(|_| true).await;
    }

    async fn react(&mut self, signal: &Message, mount: &Arc<Mount>) -> Result<()> {
        let (header, body) = (signal.header(), signal.body());
        // logind broadcasts. The bus checks the sender of those, but lets anyone address a signal to this connection.
        if header.destination().is_some() {
            return Ok(());
        }
        let locks_screen =
            match (header.interface().map(|name| name.as_str()), header.member().map(|name| name.as_str())) {
                (Some(MANAGER), Some("PrepareForSleep")) if self.events.contains(&LockOn::Sleep) => {
                    if body.deserialize()? {
                        mount.expire(|_| true).await;
                        self.inhibitor = None;
                        return Ok(());
                    }
                    return tokio::time::timeout(PATIENCE, self.inhibit()).await?;
                }
                (Some(SESSION), Some("Lock")) => true,
                // Desktops that lock the screen by themselves only set this hint.
                (Some(PROPERTIES), Some("PropertiesChanged")) => {
                    let (interface, changed, _): (String, HashMap<String, OwnedVariant>, Vec<String>) =
                        body.deserialize()?;
                    interface == SESSION
                        && changed.get("LockedHint").is_some_and(|hint| bool::try_from(hint).unwrap_or(false))
                }
                _ => false,
            };
        if locks_screen && self.events.contains(&LockOn::Screen) {
            // If logind does not say whose screen it is, lock for everyone.
            let user = tokio::time::timeout(PATIENCE, self.user_of(signal)).await.ok().flatten();
            mount.expire(move |grant| user.is_none_or(|user| user == grant.uid)).await;
        }
        Ok(())
    }

    async fn user_of(&self, signal: &Message) -> Option<u32> {
        let path = signal.header().path()?.to_owned();
        let reply =
            self.bus.call_method(Some(SERVICE), path, Some(PROPERTIES), "Get", &(SESSION, "User")).await.ok()?;
        let user: OwnedVariant = reply.body().deserialize().ok()?;
        <(u32, OwnedObjectPath)>::try_from(user).ok().map(|(uid, _)| uid)
    }
}
