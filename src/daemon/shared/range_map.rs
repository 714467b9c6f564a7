//! `<uid|gid> low [high] <map|squash> store-low`: callers' ids to the store's and back.

use std::ops::RangeInclusive;
use std::str::FromStr;

use super::rules::{IdKind, SyntaxError, Words, id};
use crate::process::Credentials;

#[derive(Debug, Clone)]
struct Rule {
    kind: IdKind,
    callers: RangeInclusive<u32>,
    store: RangeInclusive<u32>,
}

/// The first rule that matches applies. Other ids stay as they are.
#[derive(Debug, Clone, Default)]
pub struct RangeMap(Vec<Rule>);

impl FromStr for RangeMap {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let rule = |words: &mut Words, kind| {
            let callers = words.range()?;
            let span = words.take("`map` or `squash`", |word| match word {
                "map" => Some(callers.end() - callers.start()),
                "squash" => Some(0),
                _ => None,
            })?;
            let store = words.take("an id with room for the range above it", |word| {
                id(word).and_then(|low| Some(low..=low.checked_add(span).filter(|&high| high < u32::MAX)?))
            })?;
            Ok(Rule { kind, callers, store })
        };
        Words::rules(text, "range_map", rule).map(Self)
    }
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToStore,
    FromStore,
}

impl RangeMap {
    fn map(&self, kind: IdKind, direction: Direction, id: u32) -> u32 {
        let mut sides = self.0.iter().filter(|rule| rule.kind == kind).map(|rule| match direction {
            Direction::ToStore => (&rule.callers, &rule.store),
            Direction::FromStore => (&rule.store, &rule.callers),
        });
        // A squashed range has one id on the store's side, which maps back to the range's first.
        sides
            .find(|(from, _)| from.contains(&id))
            .map_or(id, |(from, to)| to.start().saturating_add(id - from.start()).min(*to.end()))
    }

    pub fn store_uid(&self, uid: u32) -> u32 {
        self.map(IdKind::User, Direction::ToStore, uid)
    }

    pub fn store_gid(&self, gid: u32) -> u32 {
        self.map(IdKind::Group, Direction::ToStore, gid)
    }

    pub fn store_credentials(&self, caller: &Credentials) -> Credentials {
        let groups = caller.groups.iter().map(|&gid| self.store_gid(gid)).collect();
        Credentials { uid: self.store_uid(caller.uid), gid: self.store_gid(caller.gid), groups }
    }

    pub fn shown_owner(&self, uid: u32, gid: u32) -> (u32, u32) {
        (self.map(IdKind::User, Direction::FromStore, uid), self.map(IdKind::Group, Direction::FromStore, gid))
    }

    pub fn store_acl(&self, acl: &mut [u8]) {
        self.map_acl(Direction::ToStore, acl);
    }

    pub fn show_acl(&self, acl: &mut [u8]) {
        self.map_acl(Direction::FromStore, acl);
    }

    /// After a 4-byte version, each entry is `tag u16 | permissions u16 | id u32`.
    fn map_acl(&self, direction: Direction, acl: &mut [u8]) {
        const NAMED_USER: u8 = 2;
        const NAMED_GROUP: u8 = 8;
        for [tag, _, _, _, id @ ..] in acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0 {
            let kind = match *tag {
                NAMED_USER => IdKind::User,
                NAMED_GROUP => IdKind::Group,
                _ => continue,
            };
            *id = self.map(kind, direction, u32::from_le_bytes(*id)).to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_papers_figure_maps_both_ways() {
        let text = "range_map = \\\r\n UID 100 map 10 \\\n uid 400 500 map 200, uid 800 999 squash 517 uid 0 -1 squash \u{2212}2";
        let map: RangeMap = text.parse().unwrap();
        assert_eq!(
            [100, 400, 500, 800, 999, 501].map(|uid| map.store_uid(uid)),
            [10, 200, 300, 517, 517, u32::MAX - 1]
        );
        assert_eq!([10, 200, 300, 517].map(|uid| map.shown_owner(uid, 7)), [(100, 7), (400, 7), (500, 7), (800, 7)]);
        assert_eq!(map.store_gid(100), 100);
    }

    #[test]
    fn a_bad_rule_is_refused_with_its_position() {
        let error = |text: &str| text.parse::<RangeMap>().unwrap_err().to_string();
        assert_eq!(error("uid 1 5 mop 7"), "at character 9: expected `map` or `squash`, found \"mop\"");
        assert_eq!(error("uid 9 5 map 7"), "at character 7: expected an id no lower than the first, found \"5\"");
        assert_eq!(
            error("uid 0 -1 map 7"),
            "at character 14: expected an id with room for the range above it, found \"7\""
        );
        assert_eq!(error("gid 1 map 2 gid"), "at character 16: expected an id, found the end");
        assert_eq!(error(""), "at character 1: expected `uid` or `gid`, found the end");
    }
}
