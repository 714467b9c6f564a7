//! The words of a range map or a cloak list, with their positions for error messages.

use std::iter::Peekable;
use std::ops::RangeInclusive;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("at character {position}: expected {expected}, found {found}")]
pub struct SyntaxError {
    position: usize,
    expected: &'static str,
    found: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdKind {
    User,
    Group,
}

pub struct Words {
    words: Peekable<std::vec::IntoIter<(usize, String)>>,
    end: usize,
}

impl Words {
    /// Reads one or more rules, after an optional `option =` as in the paper's export files.
    pub fn rules<R>(
        text: &str,
        option: &str,
        rule: impl Fn(&mut Self, IdKind) -> Result<R, SyntaxError>,
    ) -> Result<Vec<R>, SyntaxError> {
        let (mut words, mut in_word) = (Vec::<(usize, String)>::new(), false);
        for (position, letter) in (1..).zip(text.chars()) {
            let separates = letter.is_whitespace() || "\\,=\u{feff}".contains(letter);
            // The paper prints its minus signs as U+2212.
            let letter = if letter == '\u{2212}' { '-' } else { letter.to_ascii_lowercase() };
            match words.last_mut() {
                _ if separates => {}
                Some((_, word)) if in_word => word.push(letter),
                _ => words.push((position, letter.into())),
            }
            in_word = !separates;
        }
        let mut words = Self { words: words.into_iter().peekable(), end: text.chars().count() + 1 };
        words.words.next_if(|(_, word)| word == option);
        let mut rules = Vec::new();
        while rules.is_empty() || words.words.peek().is_some() {
            let kind = words.take("`uid` or `gid`", |word| match word {
                "uid" => Some(IdKind::User),
                "gid" => Some(IdKind::Group),
                _ => None,
            })?;
            rules.push(rule(&mut words, kind)?);
        }
        Ok(rules)
    }

    pub fn take<T>(&mut self, expected: &'static str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, SyntaxError> {
        let Some((position, word)) = self.words.next() else {
            return Err(SyntaxError { position: self.end, expected, found: "the end".into() });
        };
        parse(&word).ok_or_else(|| SyntaxError { position, expected, found: format!("{word:?}") })
    }

    /// `low [high]`
    pub fn range(&mut self) -> Result<RangeInclusive<u32>, SyntaxError> {
        let low = self.take("an id", id)?;
        let has_high = self.words.peek().is_some_and(|(_, word)| !word.starts_with(char::is_alphabetic));
        let high = if has_high {
            self.take("an id no lower than the first", |word| id(word).filter(|&high| high >= low))?
        } else {
            low
        };
        Ok(low..=high)
    }
}

/// Negative ids count back from 2^32, as in the paper: -1 is the highest and -2 is nobody.
pub fn id(word: &str) -> Option<u32> {
    word.parse::<u32>().ok().or_else(|| word.parse::<i32>().ok().map(i32::cast_unsigned))
}
