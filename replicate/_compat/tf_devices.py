"""Ask TensorFlow how much memory its devices have, and how they are set up."""

import functools

from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session as session
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from replicate.util.devices import short_name


@functools.cache
def memory_limits() -> dict[str, int]:
    """Return the bytes that TensorFlow may use on each GPU. This starts TensorFlow."""
    context.ensure_initialized()
    listed = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        name_of, bytes_of = session.TF_DeviceListName, session.TF_DeviceListMemoryBytes
        every = range(session.TF_DeviceListCount(listed))
        gpus = (i for i in every if session.TF_DeviceListType(listed, i) == "GPU")
        return {short_name(name_of(listed, i)): bytes_of(listed, i) for i in gpus}
    finally:
        session.TF_DeleteDeviceList(listed)


def is_determined() -> bool:
    """Tell whether op determinism has been turned on."""
    return config.is_op_determinism_enabled()
