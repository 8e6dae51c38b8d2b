"""The measurements that docs/ quotes, and the only package that imports a peer library."""
