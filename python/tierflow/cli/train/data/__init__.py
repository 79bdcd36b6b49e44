"""From data files to batches: `files`, `shapes`, `chats`, `tokens`, `sample` and `batches`."""
