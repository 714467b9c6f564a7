//! The cryptfs daemon and its two command lines. Knows nothing of byte layouts.

pub mod cli;
pub mod control;
pub mod daemon;
mod logging;
mod mounts;
mod process;
#[allow(unsafe_code)]
mod sys;
