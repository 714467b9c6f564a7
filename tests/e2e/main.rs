//! Tests through real mounts and the real command lines.

mod exchange;
mod harness;
mod in_place;
mod posix;
mod sample;
mod sharing;
mod transcripts;
