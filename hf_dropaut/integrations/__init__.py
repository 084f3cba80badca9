"""Everything that knows another library's insides. tests/test_integrations.py fails if one changes under us."""
