/* NVIDIA's runtime wheel includes this header but does not ship it. Host code needs none of it. */
