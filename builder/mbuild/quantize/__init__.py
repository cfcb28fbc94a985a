"""`--quantize int4` and `--quantize int8`, which need no data set."""
