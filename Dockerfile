# This file has never been built.
#
#   docker build -t mbuild .
#   docker run --gpus all --shm-size=1g -p 8000:8000 -v "$PWD/repository:/models" mbuild
#
# Triton's Python backend and NCCL both use shared memory, of which Docker's default is only 64 MB.
ARG TRITON_RELEASE=25.10
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3 AS triton

FROM triton AS wheels
RUN apt-get update && apt-get install -y --no-install-recommends g++ make python3-dev
COPY . /opt/mbuild
RUN make -C /opt/mbuild wheels

FROM triton
# The runtime's extras, with commas between them: tensor-parallel, tensorrt.
ARG EXTRAS=""
# NumPy stays at the image's version, for which its Python backend was built.
RUN --mount=from=wheels,source=/opt/mbuild,target=/opt/mbuild \
    python3 -m pip install --no-cache-dir -c /opt/mbuild/constraints.txt \
    "$(echo /opt/mbuild/dist/mbuild_runtime-*.whl)${EXTRAS:+[$EXTRAS]}" \
    "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"

CMD ["tritonserver", "--model-repository=/models"]
