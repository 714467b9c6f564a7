//! Extended attributes: `user.*` is sealed, ACLs pass through, and no other kind is stored.

use cipher::Suite;
use rustix::buffer::{SpareCapacity, spare_capacity};
use rustix::fs::{self, Mode, XattrFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::{Entry, Fault, Result, sys};

/// The kernel's limit for a value and for a list of names.
const MAX_LEN: usize = 64 * 1024;
const USUAL_LEN: usize = 512;

pub fn is_acl(name: &[u8]) -> bool {
    matches!(name, b"system.posix_acl_access" | b"system.posix_acl_default")
}

pub fn is_stored_attribute(name: &[u8]) -> bool {
    is_acl(name) || name.starts_with(b"user.")
}

/// Offers little room first: the kernel allocates and clears as much as it is offered, even for no result.
fn fetch(call: impl Fn(SpareCapacity<u8>) -> rustix::io::Result<usize>) -> rustix::io::Result<Vec<u8>> {
    let within = |room| {
        let mut bytes = Vec::with_capacity(room);
        retry_on_intr(|| call(spare_capacity(&mut bytes))).map(|_| bytes)
    };
    within(USUAL_LEN).or_else(|errno| if errno == Errno::RANGE { within(MAX_LEN) } else { Err(errno) })
}

impl Entry<'_> {
    /// The sealed name of an attribute, or `None` if it is stored as it is.
    fn sealed_name(self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        if !is_stored_attribute(name) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let plain = is_acl(name) || self.tree.key.suite() == Suite::Identity;
        Ok((!plain).then(|| names::sealed_attribute_name(&self.tree.key, name)))
    }

    /// rclone has no attributes. It says so for directories, but gives `EIO` for files.
    fn explain(self, errno: Errno) -> Errno {
        let list_top = || fs::listxattr(sys::proc_path(self.tree.root_fd(), c""), &mut [0u8; 0]);
        if errno == Errno::IO && list_top() == Err(Errno::OPNOTSUPP) { Errno::OPNOTSUPP } else { errno }
    }

    // The calls below follow a path only where its last step is the link in /proc.

    fn raw_get(self, name: &[u8]) -> rustix::io::Result<Vec<u8>> {
        let path = sys::proc_path(self.fd, self.name);
        fetch(|room| match self.name.is_empty() {
            true => fs::getxattr(&path, name, room),
            false => fs::lgetxattr(&path, name, room),
        })
        .map_err(|errno| self.explain(errno))
    }

    fn raw_list(self) -> rustix::io::Result<Vec<u8>> {
        let path = || sys::proc_path(self.fd, self.name);
        let listed = match self.name.is_empty() {
            true => match fetch(|room| fs::flistxattr(self.fd, room)) {
                Err(Errno::BADF) => fetch(|room| fs::listxattr(path(), room)),
                listed => listed,
            },
            false => fetch(|room| fs::llistxattr(path(), room)),
        };
        match listed.map_err(|errno| self.explain(errno)) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(Vec::new()),
            listed => listed,
        }
    }

    pub fn attribute(self, name: &[u8]) -> Result<Vec<u8>> {
        let Some(sealed_name) = self.sealed_name(name)? else { return Ok(self.raw_get(name)?) };
        let opened = names::open_attribute(&self.tree.key, &sealed_name, &self.raw_get(&sealed_name)?);
        opened.and_then(Result::ok).map(|(_, value)| value).ok_or(Fault::DamagedAttribute)
    }

    pub fn set_attribute(self, name: &[u8], value: &[u8], flags: XattrFlags) -> Result<()> {
        let sealed_name = self.sealed_name(name)?;
        let sealed = sealed_name.as_ref().map(|_| names::seal_attribute(&self.tree.key, name, value)).transpose()?;
        let (name, value) = (sealed_name.as_deref().unwrap_or(name), sealed.as_deref().unwrap_or(value));
        let path = sys::proc_path(self.fd, self.name);
        Ok(retry_on_intr(|| match self.name.is_empty() {
            true => fs::setxattr(&path, name, value, flags),
            false => fs::lsetxattr(&path, name, value, flags),
        })
        .map_err(|errno| self.explain(errno))?)
    }

    pub fn remove_attribute(self, name: &[u8]) -> Result<()> {
        Ok(self.raw_remove(self.sealed_name(name)?.as_deref().unwrap_or(name))?)
    }

    pub(crate) fn raw_remove(self, name: &[u8]) -> rustix::io::Result<()> {
        let path = sys::proc_path(self.fd, self.name);
        retry_on_intr(
            || if self.name.is_empty() { fs::removexattr(&path, name) } else { fs::lremovexattr(&path, name) },
        )
        .map_err(|errno| self.explain(errno))
    }

    pub fn attributes(self) -> Result<Attributes> {
        let mut all = Attributes::default();
        for stored in self.raw_list()?.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            if !is_stored_attribute(stored) {
                all.unstorable.push(stored.into());
                continue;
            }
            let mut value = match self.insisting(Mode::RUSR, || self.raw_get(stored)) {
                Err(Fault::Os(Errno::NODATA)) => continue,
                value => value?,
            };
            value.shrink_to_fit();
            if self.sealed_name(stored)?.is_none() {
                all.intact.push((stored.into(), value));
                continue;
            }
            match names::open_attribute(&self.tree.key, stored, &value) {
                Some(Ok(attribute)) => all.intact.push(attribute),
                Some(Err(_)) => all.damaged.push(stored.into()),
                None => {}
            }
        }
        Ok(all)
    }
}

#[derive(Default)]
pub struct Attributes {
    pub intact: Vec<names::Attribute>,
    /// By backing name.
    pub damaged: Vec<Vec<u8>>,
    /// The names of those of a kind that no vault keeps.
    pub unstorable: Vec<Vec<u8>>,
}
