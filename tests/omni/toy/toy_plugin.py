"""A CPU platform and a pipeline of two stages for real vLLM-Omni. Put this folder on PYTHONPATH."""


def platform():
    return "toy_platform.CpuOmniPlatform"


def register():
    import toy_models
    from vllm.model_executor.models import ModelRegistry
    from vllm_omni.config import pipeline_registry, stage_config
    from vllm_omni.model_executor.models.registry import OmniModelRegistry

    if "toy" in pipeline_registry.OMNI_PIPELINES:
        return
    for registry in ModelRegistry, OmniModelRegistry:
        for model in toy_models.ToyTalker, toy_models.ToyVocoder:
            registry.register_model(model.__name__, model)  # a name would cost a process to inspect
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
    stages = talker, vocoder
    pipeline = stage_config.PipelineConfig(model_type="toy", model_arch="ToyTalker", stages=stages)
    pipeline_registry.register_pipeline(pipeline)
