import pydantic


class Job(pydantic.BaseModel):
    prompt: str
    steps: int = pydantic.Field(20, ge=1, le=500)
    seed: int = pydantic.Field(0, ge=0, lt=1 << 63)
