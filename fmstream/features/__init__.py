"""Arrow batches to blocks of hashed rows: roles, canonical values, bins and crosses."""
