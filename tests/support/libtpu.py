"""libtpu's metrics service, on a real gRPC server with the real protobuf's encoding."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import descriptor_pb2, message_factory

DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"
MEMORY_USED = "tpu.runtime.hbm.memory.usage.bytes"

_MESSAGES = {
    "Request": {"metric_name": (1, "string")},
    "Response": {"metric": (1, "Series")},
    "Series": {"name": (1, "string"), "metrics": (3, "Point")},
    "Point": {"attribute": (1, "Attribute"), "gauge": (3, "Gauge")},
    "Attribute": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {"int_attr": (3, "int64")},
    "Gauge": {"as_double": (1, "double"), "as_int": (2, "int64")},
}


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="metrics.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            of = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if key == "metrics" else "LABEL_OPTIONAL"
            message.field.add(name=key, number=number, label=label, **of)
    return message_factory.GetMessages([file])


@contextmanager
def libtpu_server(address, metrics):
    """`metrics` has, by name, the value for each device id. Yields the port."""
    classes = _classes()

    def answer(request, context):
        name = classes["Request"].FromString(request).metric_name
        if name not in metrics:
            context.abort(grpc.StatusCode.NOT_FOUND, name)
        points = [
            {
                "attribute": {"key": "device-id", "value": {"int_attr": device}},
                "gauge": {"as_double" if isinstance(value, float) else "as_int": value},
            }
            for device, value in metrics[name].items()
        ]
        return classes["Response"](metric={"name": name, "metrics": points}).SerializeToString()

    service = grpc.method_handlers_generic_handler(
        "tpu.monitoring.runtime.RuntimeMetricService",
        {"GetRuntimeMetric": grpc.unary_unary_rpc_method_handler(answer)},
    )
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [service])
        port = server.add_insecure_port(address)
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()
