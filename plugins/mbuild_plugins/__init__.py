"""The plugin ops: their schemas, torch references and weight layouts."""
