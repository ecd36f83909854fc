"""Tool calls. `formats` describes each family's markup, and the readers and grammars work from that."""
