//! What is agreed with the kernel, and telling it to forget what it has cached.

use fuser::{INodeNo, InitFlags, KernelConfig, Notifier, Version};
use names::PlainName;

use super::Policy;

const MAX_WRITE: u32 = 1 << 20;
/// The first protocol version in which all entries can be expired at once.
const EPOCHS: Version = Version(7, 44);

/// A byte range of one inode's cached contents. A `len` of 0 reaches to the end.
#[derive(Debug, Clone, Copy)]
pub struct Pages {
    pub node: INodeNo,
    pub offset: u64,
    pub len: u64,
}

impl Pages {
    pub fn all(node: INodeNo) -> Self {
        Self { node, offset: 0, len: 0 }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Features {
    checks_permissions: bool,
    has_coherent_direct_io: bool,
}

pub struct Kernel {
    notifier: Notifier,
    /// Otherwise the store checks them. That saves asking for a directory's attributes after every change in it.
    pub checks_permissions: bool,
    /// Writes that bypass the page cache drop the pages that they overlap, and such files can still be mapped.
    pub has_coherent_direct_io: bool,
}

pub fn negotiate(config: &mut KernelConfig, policy: &Policy, default_permissions: bool) -> std::io::Result<Features> {
    // Not `FUSE_ATOMIC_O_TRUNC`: the kernel holds no lock for it, so an append could land at the old end.
    let mut wanted = InitFlags::FUSE_DONT_MASK
        | InitFlags::FUSE_DO_READDIRPLUS
        | InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_HANDLE_KILLPRIV_V2
        | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
        | InitFlags::FUSE_NO_EXPORT_SUPPORT
        | InitFlags::FUSE_HAS_SYNCFS;
    let revalidates = policy.outside_changes || policy.sharing.is_some();
    wanted |= if revalidates { InitFlags::FUSE_AUTO_INVAL_DATA } else { InitFlags::FUSE_CACHE_SYMLINKS };
    wanted.set(InitFlags::FUSE_WRITEBACK_CACHE, policy.write_back);
    // Without epochs, cached entries would stay reachable below a directory that has lost its search permission.
    // This flag turns the kernel's own checks on after all.
    let late_checks = !default_permissions && policy.sharing.is_none() && config.kernel_abi() < EPOCHS;
    wanted.set(InitFlags::FUSE_POSIX_ACL, late_checks);
    wanted &= config.capabilities();
    config
        .add_capabilities(wanted)
        .map_err(|refused| std::io::Error::other(format!("the kernel refused {refused:?}")))?;
    config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
    let _ = (config.set_max_write(MAX_WRITE), config.set_max_background(64));
    Ok(Features {
        checks_permissions: default_permissions || late_checks,
        has_coherent_direct_io: wanted.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP),
    })
}

/// A notification fails only if the kernel has nothing to forget, or the mount has gone.
impl Kernel {
    pub fn new(notifier: Notifier, features: Features) -> Self {
        Self {
            notifier,
            checks_permissions: features.checks_permissions,
            has_coherent_direct_io: features.has_coherent_direct_io,
        }
    }

    /// Safe inside a request.
    pub fn forget_attributes(&self, node: INodeNo) {
        let _ = self.notifier.inval_inode(node, -1, 0);
    }

    /// Safe inside a request. False if this kernel cannot.
    pub fn forget_all_names(&self) -> bool {
        self.notifier.inc_epoch().is_ok()
    }

    /// Waits for the pages' locks and writes back the dirty ones, so never inside a request.
    pub fn forget_pages(&self, pages: Pages) {
        let _ = self.notifier.inval_inode(pages.node, pages.offset as i64, pages.len as i64);
    }

    /// Waits for the root's lock, so never inside a request.
    pub fn forget_top_name(&self, name: &PlainName) {
        let _ = self.notifier.inval_entry(INodeNo::ROOT, name.as_os_str());
    }

    /// Waits for the pages' locks, so only while the file has no handle.
    pub fn fill_cache(&self, node: INodeNo, contents: &[u8]) -> bool {
        self.notifier.store(node, 0, contents).is_ok()
    }
}
