"""rowgrad beside FBGEMM under the emulator's model of an H100."""
