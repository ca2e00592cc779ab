//! Reading and writing single MEGA files, for the Python package.
