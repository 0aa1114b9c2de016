"""Has Ray or Slurm place the workers of a cluster. `crates/cli/src/scheduler.rs` starts it."""
