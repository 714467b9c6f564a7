//! Tests through real mounts and the real command lines.

mod harness;
mod posix;
mod transcripts;
