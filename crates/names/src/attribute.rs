//! `user.*` attributes. The backing name is a keyed hash, and the value holds the plain name, which binds the two.

use cipher::{Domain, Inauthentic, Key};

use crate::{BASE64, BadName};

const PREFIX: &[u8] = b"user.cryptfs.";
const NONCE_LEN: usize = 8;

/// A name and its value.
pub type Attribute = (Vec<u8>, Vec<u8>);

pub fn sealed_attribute_name(key: &Key, name: &[u8]) -> Vec<u8> {
    [PREFIX, BASE64.encode(&key.names().hash(Domain::AttributeName, name)).as_bytes()].concat()
}

/// `AES-SIV( nonce | name length | name | value )`
pub fn seal_attribute(key: &Key, name: &[u8], value: &[u8]) -> Result<Vec<u8>, BadName> {
    let len = u8::try_from(name.len()).map_err(|_| BadName::TooLong)?;
    let nonce: [u8; NONCE_LEN] = rand::random();
    Ok(key.names().seal(Domain::AttributeValue, &[&nonce[..], &[len], name, value].concat()))
}

/// The plain name and value of a backing attribute. `None` if some other program put it there.
pub fn open_attribute(key: &Key, backing_name: &[u8], sealed: &[u8]) -> Option<Result<Attribute, Inauthentic>> {
    let open = || {
        let plain = key.names().open(Domain::AttributeValue, sealed).ok()?;
        let (len, rest) = plain.get(NONCE_LEN..)?.split_first()?;
        let (name, value) = rest.split_at_checked(usize::from(*len))?;
        (sealed_attribute_name(key, name) == backing_name).then(|| (name.into(), value.into()))
    };
    backing_name.starts_with(PREFIX).then(|| open().ok_or(Inauthentic))
}
