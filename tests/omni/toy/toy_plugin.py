"""A CPU platform and two small pipelines for real vLLM-Omni. Put this folder on PYTHONPATH."""

import dataclasses


def platform():
    return "toy_platform.CpuOmniPlatform"


def register():
    import toy_models
    from vllm.model_executor.models import ModelRegistry
    from vllm_omni.config import pipeline_registry, stage_config
    from vllm_omni.distributed.omni_connectors.transfer_adapter import chunk_transfer_adapter
    from vllm_omni.model_executor.models.registry import OmniModelRegistry

    if "toy" in pipeline_registry.OMNI_PIPELINES:
        return
    for registry in ModelRegistry, OmniModelRegistry:
        for model in toy_models.ToyTalker, toy_models.ToyVocoder:
            registry.register_model(model.__name__, model)  # a name would cost a process to inspect
    toy_models.note_heard_tokens(chunk_transfer_adapter.OmniChunkTransferAdapter)
    talker = stage_config.StagePipelineConfig(
        stage_id=0,
        model_stage="talker",
        execution_type=stage_config.StageExecutionType.LLM_AR,
        owns_tokenizer=True,
        final_output=True,
        final_output_type="text",
        engine_output_type="latent",
        async_chunk_process_next_stage_input_func="toy_models.next_chunk",
    )
    vocoder = stage_config.StagePipelineConfig(
        stage_id=1,
        model_stage="code2wav",
        execution_type=stage_config.StageExecutionType.LLM_GENERATION,
        input_sources=(0,),
        final_output=True,
        final_output_type="audio",
        engine_output_type="audio",
        model_arch="ToyVocoder",
    )
    relay = stage_config.StagePipelineConfig(
        stage_id=1,
        model_stage="relay",
        execution_type=stage_config.StageExecutionType.LLM_AR,
        input_sources=(0,),
        engine_output_type="latent",
        async_chunk_process_next_stage_input_func="toy_models.next_chunk",
    )
    last = dataclasses.replace(vocoder, stage_id=2, input_sources=(1,))
    for name, stages in {"toy": (talker, vocoder), "relayed_toy": (talker, relay, last)}.items():
        pipeline_registry.register_pipeline(
            stage_config.PipelineConfig(model_type=name, model_arch="ToyTalker", stages=stages)
        )
