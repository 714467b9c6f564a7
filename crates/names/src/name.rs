use std::ffi::{CStr, CString};
use std::fmt::{self, Write};

pub const MAX_NAME_LEN: usize = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("the name is too long")]
    TooLong,
    #[error("the name is empty, is . or .., or contains / or NUL")]
    Invalid,
}

fn validate(name: &[u8]) -> Result<(), BadName> {
    if name.len() > MAX_NAME_LEN {
        Err(BadName::TooLong)
    } else if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        Err(BadName::Invalid)
    } else {
        Ok(())
    }
}

/// One path component as programs see it. It cannot lead out of its directory.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PlainName(Box<[u8]>);

impl PlainName {
    pub fn new(name: &[u8]) -> Result<Self, BadName> {
        validate(name).map(|()| Self(name.into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_os_str(&self) -> &std::ffi::OsStr {
        std::os::unix::ffi::OsStrExt::from_bytes(&self.0)
    }
}

/// One path component in the store. It cannot lead out of its directory.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BackingName(CString);

impl BackingName {
    pub fn new(name: impl Into<Vec<u8>>) -> Result<Self, BadName> {
        let name = name.into();
        validate(&name)?;
        CString::new(name).map(Self).map_err(|_| BadName::Invalid)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn as_c_str(&self) -> &CStr {
        &self.0
    }
}

impl fmt::Display for BackingName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(self.as_bytes()).fmt(f)
    }
}

/// Travels inside each name, and makes equal names look different in different directories.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DirTag(pub(crate) [u8; DirTag::LEN]);

impl DirTag {
    pub(crate) const LEN: usize = 8;
}

/// Shows arbitrary bytes so that they cannot steer a terminal or pass for another name.
pub struct Escaped<'a>(pub &'a [u8]);

impl<'a> Escaped<'a> {
    pub fn path(path: &'a (impl AsRef<std::ffi::OsStr> + ?Sized)) -> Self {
        Self(path.as_ref().as_encoded_bytes())
    }
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for letter in chunk.valid().chars() {
                let reorders = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
                if letter.is_control() || reorders || letter == '\\' {
                    write!(f, "{}", letter.escape_default())?;
                } else {
                    f.write_char(letter)?;
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}
