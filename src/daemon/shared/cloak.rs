//! `<uid|gid> mask low [high]`: which of other people's files a caller can see.

use std::ops::RangeInclusive;
use std::str::FromStr;

use super::rules::{IdKind, SyntaxError, Words};
use crate::process::Credentials;

#[derive(Debug, Clone)]
struct Rule {
    kind: IdKind,
    /// `+`: a file is shown if its mode has a bit of the mask. `-`: it is hidden if so.
    show: bool,
    /// Bits of a mode: set-id and sticky, group, other.
    mask: u32,
    owners: RangeInclusive<u32>,
}

/// A file is hidden if any rule for its owner or group hides it.
#[derive(Debug, Clone, Default)]
pub struct Cloak(Vec<Rule>);

impl FromStr for Cloak {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let mask = |word: &str| match *word.as_bytes() {
            [sign @ (b'+' | b'-'), special @ b'0'..=b'7', group @ b'0'..=b'7', other @ b'0'..=b'7'] => {
                let digit = |byte: u8| u32::from(byte - b'0');
                Some((sign == b'+', digit(special) << 9 | digit(group) << 3 | digit(other)))
            }
            _ => None,
        };
        let rule = |words: &mut Words, kind| {
            let (show, mask) = words.take("a mask: + or - and three octal digits", mask)?;
            Ok(Rule { kind, show, mask, owners: words.range()? })
        };
        Words::rules(text, "cloak_list", rule).map(Self)
    }
}

impl Cloak {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All ids are the store's.
    pub fn hides(&self, caller: &Credentials, (uid, gid): (u32, u32), mode: u32) -> bool {
        let in_group = caller.gid == gid || caller.groups.contains(&gid);
        let bits = if in_group { mode } else { mode & !0o070 };
        let hides = |rule: &Rule| {
            rule.owners.contains(if rule.kind == IdKind::User { &uid } else { &gid })
                && (bits & rule.mask != 0) != rule.show
        };
        caller.uid != uid && self.0.iter().any(hides)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOE: u32 = 1;
    const EZK: u32 = 2;
    const SRC: u32 = 10;
    const FAC: u32 = 11;

    /// Table 1 of Spadavecchia and Zadok, "Enhancing NFS Cross-Administrative Domain Access": J1 to J4, E5 to E10.
    const FILES: [(u32, u32, u32); 10] = [
        (0o0600, JOE, SRC),
        (0o0640, JOE, SRC),
        (0o2666, JOE, SRC),
        (0o0700, JOE, SRC),
        (0o0750, EZK, SRC),
        (0o0750, EZK, FAC),
        (0o4775, EZK, SRC),
        (0o0775, EZK, FAC),
        (0o6700, EZK, SRC),
        (0o0000, EZK, SRC),
    ];

    /// A row of Table 2: what each user sees of the other's files. `A` is readable, `v` visible, `.` hidden.
    fn row(mask: &str) -> String {
        let cloak: Cloak = format!("uid {mask} 1 2").parse().unwrap();
        let cell = |&(mode, uid, gid): &(u32, u32, u32)| {
            let other = if uid == JOE { (EZK, vec![SRC, FAC]) } else { (JOE, vec![SRC]) };
            let caller = Credentials { uid: other.0, gid: SRC, groups: other.1 };
            assert!(!cloak.hides(&Credentials { uid, ..caller.clone() }, (uid, gid), mode));
            let readable = mode & if caller.groups.contains(&gid) { 0o040 } else { 0o004 } != 0;
            if cloak.hides(&caller, (uid, gid), mode) {
                '.'
            } else if readable {
                'A'
            } else {
                'v'
            }
        };
        FILES.iter().map(cell).collect()
    }

    #[test]
    fn the_rows_that_agree_with_the_papers_rule_are_as_printed() {
        assert_eq!(row("+000"), "..........");
        assert_eq!(row("+007"), "..A...AA..");
        assert_eq!(row("+077"), ".AA.A.AA..");
        assert_eq!(row("-400"), "vAAvAv.A.v");
        assert_eq!(row("-200"), "vA.vAvAA.v");
        assert_eq!(row("-000"), "vAAvAvAAvv");
    }

    #[test]
    fn the_other_rows_follow_the_rule() {
        assert_eq!(row("+070"), ".AA.A.A...");
        assert_eq!(row("-007"), "vA.vAv..vv");
        assert_eq!(row("-070"), "v..v.v.Avv");
        assert_eq!(row("-077"), "v..v.v..vv");
        assert_eq!(row("-004"), "vA.vAv..vv");
    }

    #[test]
    fn a_bad_mask_is_refused_with_its_position() {
        let error = "uid +000 1 gid 077 5".parse::<Cloak>().unwrap_err().to_string();
        assert_eq!(error, "at character 16: expected a mask: + or - and three octal digits, found \"077\"");
    }
}
