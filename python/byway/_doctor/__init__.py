"""`byway doctor`. `crates/cli/src/commands/doctor.rs` starts it."""
