"""Why a frame got its verdict."""
