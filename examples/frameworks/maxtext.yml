# A tiny model on synthetic data, with MaxText's cloud features off. See docs/frameworks.md.
base_config: base.yml

run_name: tiny
dataset_type: synthetic
steps: 4
learning_rate: 0.01
learning_rate_schedule_steps: 20
checkpoint_period: 2

base_emb_dim: 32
base_mlp_dim: 64
base_num_decoder_layers: 2
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 16
vocab_size: 256
max_target_length: 32
per_device_batch_size: 1
attention: dot_product
dtype: float32
sharding_tolerance: 1.0

jax_cache_dir: ""
log_config: false
enable_goodput_recording: false
monitor_goodput: false
monitor_step_time_deviation: false
enable_gcp_goodput_metrics: false
enable_gcp_step_deviation_metrics: false
enable_rolling_window_goodput: false
managed_mldiagnostics_on_demand_profiling: false
