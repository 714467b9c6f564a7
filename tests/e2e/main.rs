//! Tests through real mounts and the real command lines.

mod damage;
mod disk;
mod exchange;
mod expiry;
mod fixtures;
mod full_disk;
mod harness;
mod hostile_store;
mod in_place;
mod kills;
mod model;
mod posix;
mod power_cuts;
mod remote_store;
mod replicas;
mod sample;
mod sessions;
mod several_keys;
mod shared;
mod sharing;
mod stress;
mod transcripts;
mod workload;
