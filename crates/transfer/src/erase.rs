//! Deleting a key with everything that is stored under it.

use cipher::KeyId;
use rayon::prelude::*;
use vault::Vault;

use crate::Error;
use crate::end::{End, plain_tree};
use crate::scan::{Manner, Scan};
use crate::tally::{Tally, on_all_cores};

pub fn ensure_removable(vault: &Vault, key: KeyId) -> Result<(), Error> {
    if vault.keys()?.iter().all(|&other| other == key) { Err(Error::LastKey) } else { Ok(()) }
}

/// Needs [`Vault::lock`] held. The slots go last, so that the same secret can finish an interrupted removal.
pub fn remove_key(vault: &Vault, key: KeyId) -> Result<(), Error> {
    ensure_removable(vault, key)?;
    let (store, tally) = (plain_tree(vault)?, Tally::new(&|_| {}));
    for dir in vault.key_dirs(key)? {
        on_all_cores(|| -> Result<(), Error> {
            let scan = Scan::all(End::new(&store, dir, None), Manner::Insist, &tally, |_| true)?;
            scan.make_writable();
            scan.nodes.par_iter().for_each(|node| {
                let removed = node.names.iter().try_for_each(|name| scan.remove(name, node.attr));
                removed.unwrap_or_else(|cause| scan.fail_node(node, cause));
            });
            scan.remove_folders();
            tally.verdict(Error::Stuck)
        })?;
    }
    Ok(vault.remove_empty_key(key)?)
}
