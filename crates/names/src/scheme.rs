//! `backing name = base64url( AES-SIV( directory tag | name | zeros to a multiple of 16 ) )`

use cipher::{ContentKey, Domain, Key, Key1998, SIV_LEN};

use crate::{BASE64, BackingName, BadName, DirTag, MAX_NAME_LEN, PlainName, STAND_IN_LEN, is_base64, legacy, stand_in};

const BLOCK: usize = 16;
/// Leaves room for the text that sync clients add to a conflict copy.
pub const MAX_BACKING_LEN: usize = 220;
const SIDE_SUFFIX: &[u8] = b".name";

/// The name encryption of one key.
#[derive(Clone, Copy)]
pub struct Names<'a>(pub &'a Key);

pub(crate) enum Scheme<'a> {
    Siv,
    Blowfish(&'a Key1998),
    Identity,
}

pub struct Encoded {
    pub backing: BackingName,
    /// For a long name: the file that must exist before the entry does.
    pub side: Option<SideFile>,
}

pub struct SideFile {
    pub name: BackingName,
    pub contents: Vec<u8>,
}

impl SideFile {
    pub const MAX_LEN: usize = SIV_LEN + (DirTag::LEN + MAX_NAME_LEN).next_multiple_of(BLOCK);
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decoded {
    /// `copy` tells that a sync client added text to the backing name.
    Entry { tag: DirTag, name: PlainName, copy: bool },
    /// The side file of a long name, or a conflict copy of one.
    SideFile,
    /// Not a name of this key.
    Foreign,
}

impl<'a> Names<'a> {
    pub(crate) fn scheme(self) -> Scheme<'a> {
        match self.0.content() {
            ContentKey::Blowfish(key) => Scheme::Blowfish(key),
            ContentKey::Identity => Scheme::Identity,
            _ => Scheme::Siv,
        }
    }

    /// Whether one plain name can have several backing names, so that a miss needs a listing.
    pub fn has_tags(self) -> bool {
        matches!(self.scheme(), Scheme::Siv)
    }

    /// The tag of a directory while it is empty. The root has no name.
    pub fn derived_tag(self, directory: Option<&BackingName>) -> DirTag {
        if !self.has_tags() {
            return DirTag::default();
        }
        let hash = self.0.names().hash(Domain::DirectoryTag, directory.map_or(&[], BackingName::as_bytes));
        DirTag(*hash.first_chunk().expect("a hash is longer than a tag"))
    }

    pub fn encode(self, tag: DirTag, name: &PlainName) -> Result<Encoded, BadName> {
        let short = |text: Vec<u8>| Ok(Encoded { backing: BackingName::new(text)?, side: None });
        match self.scheme() {
            Scheme::Identity => short(name.as_bytes().into()),
            Scheme::Blowfish(key) => short(legacy::encode(key, name.as_bytes())),
            Scheme::Siv => {
                let mut padded = [0; SideFile::MAX_LEN];
                let len = DirTag::LEN + name.as_bytes().len();
                padded[..DirTag::LEN].copy_from_slice(&tag.0);
                padded[DirTag::LEN..len].copy_from_slice(name.as_bytes());
                let sealed = self.0.names().seal(Domain::Name, &padded[..len.next_multiple_of(BLOCK)]);
                if BASE64.encode_len(sealed.len()) <= MAX_BACKING_LEN {
                    return short(BASE64.encode(&sealed).into());
                }
                let backing = BackingName::new(stand_in(&sealed))?;
                let name = self.side_file_of(&backing).expect("a stand-in has a side file");
                Ok(Encoded { backing, side: Some(SideFile { name, contents: sealed }) })
            }
        }
    }

    /// `read_side` returns the contents of a side file in the same directory, or `None` if there is none.
    pub fn decode<E>(
        self,
        backing: &BackingName,
        read_side: impl FnOnce(&BackingName) -> Result<Option<Vec<u8>>, E>,
    ) -> Result<Decoded, E> {
        let text = backing.as_bytes();
        let untagged = |name: Option<PlainName>| {
            name.map_or(Decoded::Foreign, |name| Decoded::Entry { tag: DirTag::default(), name, copy: false })
        };
        match self.scheme() {
            Scheme::Identity => return Ok(untagged(PlainName::new(text).ok())),
            Scheme::Blowfish(key) => {
                return Ok(untagged(legacy::decode(key, text).and_then(|name| PlainName::new(&name).ok())));
            }
            Scheme::Siv => {}
        }
        // Added text may itself start with base 64, so every length that a name can have is a candidate.
        let lengths = (2..=MAX_BACKING_LEN * 3 / 4 / BLOCK).rev().map(|blocks| (blocks * BLOCK * 4).div_ceil(3));
        for len in lengths.filter(|&len| len <= text.len()) {
            if let Some((tag, name)) = BASE64.decode(&text[..len]).ok().and_then(|sealed| self.open(&sealed)) {
                return Ok(Decoded::Entry { tag, name, copy: len < text.len() });
            }
        }
        let Some(side) = self.side_file_of(backing) else { return Ok(Decoded::Foreign) };
        let side_copy = text.ends_with(SIDE_SUFFIX);
        let belongs = |sealed: &Vec<u8>| sealed.len() > SIV_LEN && text.starts_with(stand_in(sealed).as_bytes());
        let sealed = read_side(if side_copy { backing } else { &side })?;
        // Side files get deleted with their directory, so the name alone is not proof. A crash leaves one blank.
        if side == *backing && sealed.as_ref().is_some_and(|sealed| sealed.iter().all(|&byte| byte == 0)) {
            return Ok(Decoded::SideFile);
        }
        Ok(match sealed.filter(belongs).and_then(|sealed| self.open(&sealed)) {
            Some(_) if side_copy => Decoded::SideFile,
            Some((tag, name)) => Decoded::Entry { tag, name, copy: text.len() > STAND_IN_LEN },
            None => Decoded::Foreign,
        })
    }

    /// The side file that `backing` needs if it is a stand-in or a conflict copy of one.
    pub fn side_file_of(self, backing: &BackingName) -> Option<BackingName> {
        let stand_in = backing.as_bytes().get(..STAND_IN_LEN).filter(|start| start.iter().all(is_base64))?;
        self.has_tags().then(|| BackingName::new([stand_in, SIDE_SUFFIX].concat()).expect("base 64 is a valid name"))
    }

    /// Whether `name` is stored with a side file.
    pub fn is_long(self, name: &PlainName) -> bool {
        let sealed_len = SIV_LEN + (DirTag::LEN + name.as_bytes().len()).next_multiple_of(BLOCK);
        self.has_tags() && BASE64.encode_len(sealed_len) > MAX_BACKING_LEN
    }

    fn open(self, sealed: &[u8]) -> Option<(DirTag, PlainName)> {
        let padded = self.0.names().open(Domain::Name, sealed).ok()?;
        let (tag, name) = padded.split_first_chunk()?;
        let len = name.iter().rposition(|&byte| byte != 0)? + 1;
        Some((DirTag(*tag), PlainName::new(&name[..len]).ok()?))
    }
}
