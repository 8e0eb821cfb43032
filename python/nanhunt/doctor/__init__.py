"""`nanhunt doctor`: tries each installed framework on a planted fault."""
