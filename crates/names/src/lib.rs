//! Plain names to backing names and back, symlink targets and attributes. Knows nothing of files or FUSE.

mod attribute;
mod conflict;
mod legacy;
mod name;
mod scheme;
mod target;

pub use attribute::{Attribute, open_attribute, seal_attribute, sealed_attribute_name};
pub use conflict::{conflict_name, looks_like_conflict};
pub use legacy::MAX_1998_NAME_LEN;
pub use name::{BackingName, BadName, DirTag, Escaped, MAX_NAME_LEN, PlainName};
pub use scheme::{Decoded, Encoded, MAX_BACKING_LEN, Names, SideFile};
pub use target::{MAX_TARGET_LEN, StoredTarget};

use data_encoding::BASE64URL_NOPAD as BASE64;

/// The length of a keyed hash in base 64, which stands in for what is too long to be a name.
const STAND_IN_LEN: usize = 22;

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_".contains(byte)
}

fn stand_in(sealed: &[u8]) -> String {
    BASE64.encode(&sealed[..cipher::SIV_LEN])
}
