//! What only a mount for all users needs: acting as the caller, id mapping and cloaking.

mod acting;
mod cloak;
mod range_map;
mod rules;
mod special;

pub(super) use acting::Acting;
pub use cloak::Cloak;
pub use range_map::RangeMap;
pub(super) use special::{access_wanted_by, may_read_link};

#[derive(Debug, Clone, Default)]
pub struct Sharing {
    pub range_map: RangeMap,
    pub cloak: Cloak,
}
