"""Registration of hdf5plugin's compression filters, independent of HDF5_PLUGIN_PATH.

On import, hdf5plugin skips each filter that HDF5 finds on the plugin path. A plugin that HDF5
loads from there is not bound to h5py's copy of the library, and fails when it is used.
Importing this module replaces such plugins; modules that use the filters import it.
"""

from contextlib import suppress

import hdf5plugin

__all__ = ["BITSHUFFLE_LZ4", "LZ4", "PLUGIN_PATH"]

# Keyword arguments for h5py's `create_dataset`
BITSHUFFLE_LZ4 = hdf5plugin.Bitshuffle(cname="lz4")
LZ4 = hdf5plugin.LZ4()

PLUGIN_PATH: str = hdf5plugin.PLUGIN_PATH  # the value of HDF5_PLUGIN_PATH for other programs


def _register_filters() -> None:
    """Register hdf5plugin's own copy of each filter that HDF5 loaded from elsewhere."""
    for name, library in hdf5plugin.get_config().registered_filters.items():
        if library == "unknown":  # not registered by hdf5plugin
            # HDF5 cannot replace a filter while the calling program has a data set open with it.
            with suppress(RuntimeError):
                hdf5plugin.register(name, force=True)


_register_filters()
