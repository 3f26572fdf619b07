"""Chat templates, thoughts, tool calls and grammars. Text goes in and out, and no model runs here."""
