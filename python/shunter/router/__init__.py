"""One endpoint in front of any number of prefillers and decoders. See docs/operators/router.md."""
