# The operator, the agent, and `python` with the client. BASE needs Python 3.11+ with venv.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL
ENV PATH=/opt/stagewire/bin:$PATH PYTHONUNBUFFERED=1 USER=stagewire

# Dependencies first, so that their layer outlives a change to the source.
COPY pyproject.toml /src/
RUN python3 -m venv /opt/stagewire \
 && python -c "import tomllib; p = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *(d for extra in ('operator', 'vllm') for d in p['optional-dependencies'][extra]), sep='\n')" > /src/requirements \
 && pip install --quiet --no-cache-dir -r /src/requirements

COPY README.md LICENSE /src/
COPY agent /src/agent
COPY operator /src/operator
RUN pip install --quiet --no-cache-dir --no-deps /src

USER 65532:65532
CMD ["python", "-m", "stagewire_operator.cluster"]
