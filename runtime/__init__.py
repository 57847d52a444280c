"""Token ids in, token ids out."""

from hloserve.common.lazy import lazy_exports

_MODULES = {
    "BufferSpec": ".kv.buffers",
    "DeviceBufferRef": ".kv.buffers",
    "Engine": ".engine.engine",
    "EngineOptions": ".engine.options",
    "KVCacheManager": ".kv.manager",
    "Output": ".requests.outputs",
    "Request": ".requests.request",
    "SamplingParams": ".requests.sampling_params",
    "Session": ".execution.session",
    "TransferError": ".kv.lease",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
