"""Token ids in, token ids out."""

from hloserve.hlo_tools.lazy import lazy_exports

_MODULES = {
    "BufferSpec": ".buffers",
    "DeviceBufferRef": ".buffers",
    "Engine": ".engine",
    "EngineOptions": ".engine_options",
    "KVCacheManager": ".kv_cache",
    "Output": ".outputs",
    "Request": ".request",
    "SamplingParams": ".sampling_params",
    "Session": ".session",
    "TransferError": ".lease",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
