"""What users call beyond `submit`. Each feature is one folder, built on the core, which never imports one."""
