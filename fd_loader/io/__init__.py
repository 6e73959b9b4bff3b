"""Moving bytes between files and memory at the speed of the device."""
