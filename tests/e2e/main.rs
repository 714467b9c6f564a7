//! Tests through real mounts and the real command lines.

mod exchange;
mod expiry;
mod harness;
mod in_place;
mod posix;
mod sample;
mod sessions;
mod several_keys;
mod shared;
mod sharing;
mod transcripts;
