pipeline: relayed_toy
model_runner: v1
async_chunk: true
dtype: float32
enable_prefix_caching: false
connectors:
  chunks: {name: SharedMemoryConnector, extra: {}}
stages:
  - stage_id: 0
    output_connectors: {to_stage_1: chunks}
    default_sampling_params: {temperature: 0.0, max_tokens: 16}
    engine_args: &small
      enforce_eager: true
      async_scheduling: false
      max_model_len: 1024
      max_num_batched_tokens: 1024
      max_num_seqs: 8
      kv_cache_memory_bytes: 134217728
  - stage_id: 1
    input_connectors: {from_stage_0: chunks}
    output_connectors: {to_stage_2: chunks}
    default_sampling_params: {temperature: 0.0, max_tokens: 6, ignore_eos: true}
    engine_args: *small
  - stage_id: 2
    input_connectors: {from_stage_1: chunks}
    default_sampling_params: {temperature: 0.0, max_tokens: 1024}
    engine_args: *small
