"""Constants that steer nothing, and that programs written against 0.1 may import."""

FAR_OFF = 0.012
SMALL_SHIFT = 0.5
IDLE_MEMORY = 20_000
