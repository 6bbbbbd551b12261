#!/usr/bin/env bash
# Writes the Python code for the .proto files beside them. With --check, fails if it is stale.
#
# The generator is old on purpose: its code runs on every protobuf runtime from 3.20 on, while the
# newest generator's runs only on the newest runtime. It needs Python 3.12 or older.
set -euo pipefail
cd "$(dirname "$0")"
out=.
if [ "${1:-}" = --check ]; then
  out=$(mktemp -d)
  trap 'rm -r "$out"' EXIT
fi
tools=../.venv-protoc
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install -q grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
fi
PATH="$tools/bin:$PATH" "$tools/bin/python" -W ignore -m grpc_tools.protoc -I. \
  --python_out="$out" --mypy_out="quiet:$out" profd/v1/*.proto
"$tools/bin/python" -W ignore -m grpc_tools.protoc -I. --grpc_python_out="$out" profd/v1/daemon.proto
for file in "$out"/profd/v1/*_pb2*; do
  cmp "$file" "${file#"$out"/}" || { echo 'Generated code is stale: run `make protos`.'; exit 1; }
done
