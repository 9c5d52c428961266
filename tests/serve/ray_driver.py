"""Joins a cluster, runs the manual's examples there, and prints what it found as JSON."""

import json
import sys

import ray
import yaml
from pydantic import ValidationError
from ray import serve
from ray._common.utils import import_attr
from ray.serve.schema import ServeDeploySchema

from lazyengine.host.ray_share import ray_gpu_share
from lazyengine.serve.ray.replica import confine_replica

address, code, config = sys.argv[1:]
ray.init(address, log_to_driver=False)
found = {"driver": ray_gpu_share(), "free": ray.available_resources()["GPU"]}

code = code.replace("self.llm = ", "confine_replica(); self.llm = ")
spy = "    def cap(self):\n        return self.llm._client.config.memory_share\n\n    async def write"
scope = {"__name__": "__main__", "confine_replica": confine_replica}
exec(code.replace("    async def write", spy), scope)
found["cap"] = scope["poet"].cap.remote().result()
found["applications"] = sorted(serve.status().applications)

(described,) = ServeDeploySchema.model_validate(yaml.safe_load(config)).applications
build = import_attr(described.import_path)
handles, lengths, *_ = build(described.args)._bound_deployment.init_args
found["built"] = {app._bound_deployment.name: lengths[name] for name, app in handles.items()}

found["refused"] = []
for wrong in (
    {"models": [{"model": "a", "max_model_len": 8}]},
    {"models": [{"model": "a", "num_gpus": 2}]},
    {"models": [{"model": "a/b"}, {"model": "a-b"}]},
    {"models": [{"model": "a"}], "api_key_env": ""},
):
    try:
        build(wrong)
    except ValidationError as error:
        found["refused"].append(error.errors()[0]["loc"][-1])
print(json.dumps(found))
