"""Internal: chooses a program's shardings. It needs no Ray and no device."""
