BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE measurements (
	gpu VARCHAR NOT NULL, 
	triton VARCHAR NOT NULL, 
	torch VARCHAR NOT NULL, 
	fingerprint VARCHAR NOT NULL, 
	created VARCHAR NOT NULL, 
	workload JSON NOT NULL, 
	arch INTEGER NOT NULL, 
	template VARCHAR NOT NULL, 
	config JSON NOT NULL, 
	status VARCHAR NOT NULL, 
	detail VARCHAR NOT NULL, 
	times_us JSON NOT NULL, compiled JSON DEFAULT '{}' NOT NULL, evidence JSON DEFAULT '{}' NOT NULL, 
	PRIMARY KEY (gpu, workload, template, config, fingerprint, triton)
);
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','db156b17c6668a68','2026-12-31T09:26:46+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 8}','ok','','[14623.586999960025]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','d4bad1efef1758d7','2026-12-31T09:26:46+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "cublas", "stages": 3, "tokens": 128}','ok','','[4212.381999991521]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','d4bad1efef1758d7','2026-12-31T09:26:46+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "triton", "stages": 3, "tokens": 128}','ok','','[18110.269999965567]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','f2b7ff40e0fab37e','2026-12-31T09:26:47+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 4}','ok','','[85681.50700000388]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','8ea9f3fc04af6d3c','2026-12-31T09:26:47+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": true, "rows": 64, "shifted": true, "stages": 2, "warps": 4}','ok','','[45177.1100000542]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','db156b17c6668a68','2026-12-31T09:26:47+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 16, "warps": 2}','ok','','[4246.856000008847]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','f2b7ff40e0fab37e','2026-12-31T09:26:47+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 16, "warps": 8}','ok','','[24623.111999972025]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','8ea9f3fc04af6d3c','2026-12-31T09:26:47+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": false, "rows": 256, "shifted": false, "stages": 4, "warps": 16}','ok','','[31741.55899989728]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','72a555eb147904df1faa323a2e856df1','2026-12-31T09:26:49+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "cudnn", "chunk": 16384}','ok','','[181206.4459999192]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','72a555eb147904df1faa323a2e856df1','2026-12-31T09:26:49+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "kernel", "chunk": 16384}','ok','','[189789.58699995017]','{}','{}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','2647a075d0b3a29a-77cdfb93ba6a93cc','2026-12-31T09:26:59+00:00','{"(dtypes)": "float32,float32", "n": 256}',0,'shipped_kernels.triple','{"BLOCK": 4, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[40477.84600004434]','{}','{"out": "2969cf7d82f81b39"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','2647a075d0b3a29a-77cdfb93ba6a93cc','2026-12-31T09:26:59+00:00','{"(dtypes)": "float32,float32", "n": 256}',0,'shipped_kernels.triple','{"BLOCK": 16, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[14831.6080000086]','{}','{"out": "2969cf7d82f81b39"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','2647a075d0b3a29a-77cdfb93ba6a93cc','2026-12-31T09:26:59+00:00','{"(dtypes)": "float32,float32", "n": 256}',0,'shipped_kernels.triple','{"BLOCK": 256, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[2083.043000084217]','{}','{"out": "2969cf7d82f81b39"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','f7d4279917523434-c1d63b0a124b11f0','2026-12-31T09:27:00+00:00','{"(dtypes)": "float32,float32", "(others)": "fad94418", "(programs)": 1, "n": 256}',0,'shipped_kernels.row_sum','{"TILE": 4, "num_stages": 3, "num_warps": 4}','ok','','[31849.911000108477, 31555.45099991741, 30887.057000086315, 30865.66700005733, 31733.13299998881]','{}','{"out": "d54afe3a17cf1384"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','f7d4279917523434-c1d63b0a124b11f0','2026-12-31T09:27:00+00:00','{"(dtypes)": "float32,float32", "(others)": "fad94418", "(programs)": 1, "n": 256}',0,'shipped_kernels.row_sum','{"TILE": 256, "num_stages": 3, "num_warps": 4}','ok','','[3069.569999979649, 2749.8220000552465, 4470.405999995819, 4134.376000024531, 4206.801000009364]','{}','{"out": "d54afe3a17cf1384"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','ac8080a24fee9827-8e00689f85083bdb','2026-12-31T09:27:00+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 3, "num_warps": 4}','ok','','[1318.1299999587281, 1212.862999977915, 1189.298999975108, 1195.4399999467569, 1163.199999950848]','{}','{"out": "777588d70663cca0"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','ac8080a24fee9827-8e00689f85083bdb','2026-12-31T09:27:00+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 5, "num_warps": 4}','ok','','[1292.3720000799221, 1251.0839999322343, 1207.7530000169645, 1168.6689999805822, 1221.658999952524]','{}','{"out": "777588d70663cca0"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','ac8080a24fee9827-8e00689f85083bdb','2026-12-31T09:27:01+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 2, "num_warps": 4}','ok','','[1317.5389999560139, 1267.1540000610548, 1169.140999991214, 1155.4650000107358, 1178.6779999738428]','{}','{"out": "777588d70663cca0"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','ac8080a24fee9827-8e00689f85083bdb','2026-12-31T09:27:01+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 5, "num_warps": 1}','ok','','[1252.8579999298017, 1230.1250000064101, 1178.3879999711644, 1195.24999990972, 1178.7679999315515]','{}','{"out": "777588d70663cca0"}');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','ac8080a24fee9827-8e00689f85083bdb','2026-12-31T09:27:01+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 1, "num_warps": 4}','ok','','[1307.7600000315215, 1215.2670000205035, 1215.0259999543778, 1169.251000078475, 1189.6290000095178]','{}','{"out": "777588d70663cca0"}');
CREATE TABLE plans (
	gpu VARCHAR NOT NULL, 
	triton VARCHAR NOT NULL, 
	torch VARCHAR NOT NULL, 
	fingerprint VARCHAR NOT NULL, 
	created VARCHAR NOT NULL, 
	workload JSON NOT NULL, 
	arch INTEGER NOT NULL, 
	method VARCHAR NOT NULL, 
	offload BOOLEAN NOT NULL, 
	model VARCHAR NOT NULL, 
	time_us FLOAT NOT NULL, 
	default_us FLOAT NOT NULL, 
	PRIMARY KEY (gpu, workload, method, offload)
);
INSERT INTO "plans" VALUES('cpu','3.6.0','2.13.0+cpu','7d291be47a26ef06','2026-12-31T09:26:50+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense',0,'tiny',21568.751,41345.6611);
CREATE TABLE winners (
	gpu VARCHAR NOT NULL, 
	triton VARCHAR NOT NULL, 
	torch VARCHAR NOT NULL, 
	fingerprint VARCHAR NOT NULL, 
	created VARCHAR NOT NULL, 
	workload JSON NOT NULL, 
	arch INTEGER NOT NULL, 
	template VARCHAR NOT NULL, 
	config JSON NOT NULL, 
	trials INTEGER NOT NULL, 
	time_us FLOAT NOT NULL, 
	default_us FLOAT NOT NULL, confirmed JSON DEFAULT '{}' NOT NULL, compiled JSON DEFAULT '{}' NOT NULL, basis JSON DEFAULT '{}' NOT NULL, sources JSON DEFAULT '{}' NOT NULL, magnitude FLOAT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (gpu, workload, template)
);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','d4bad1efef1758d7','2026-12-31T09:26:47+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "triton", "stages": 3, "tokens": 128}',2,13779.1,20065.72,'{"3.6.0": ""}','{}','{}','{}',21.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','db156b17c6668a68','2026-12-31T09:26:47+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 16, "warps": 2}',2,4377.59,15425.36,'{"3.6.0": ""}','{}','{}','{}',13.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','f2b7ff40e0fab37e','2026-12-31T09:26:47+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 16, "warps": 8}',2,47287.15,107324.65,'{"3.6.0": ""}','{}','{}','{}',16.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','8ea9f3fc04af6d3c','2026-12-31T09:26:48+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": false, "rows": 256, "shifted": false, "stages": 4, "warps": 16}',2,30659.09,43212.94,'{"3.6.0": ""}','{}','{}','{}',22.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','72a555eb147904df','2026-12-31T09:26:49+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "kernel", "chunk": 16384}',2,188379.42,231772.33,'{"3.6.0": ""}','{}','{}','{}',37.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','922e8d88278ed2e9','2026-12-31T09:26:59+00:00','{"(dtypes)": "float32,float32", "n": 256}',0,'shipped_kernels.triple','{"BLOCK": 256, "num_ctas": 1, "num_stages": 3, "num_warps": 4}',3,3963.8,43788.43,'{"3.6.0": ""}','{}','{"(budget)": 0, "(measured as)": "2647a075d0b3a29a-77cdfb93ba6a93cc"}','{"/tmp/program/shipped_kernels.py:triple": "01c14ac42e86cb32"}',8.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','eee9fd94caeaac6b','2026-12-31T09:27:00+00:00','{"(dtypes)": "float32,float32", "(others)": "fad94418", "(programs)": 1, "n": 256}',0,'shipped_kernels.row_sum','{"TILE": 256, "num_stages": 3, "num_warps": 4}',2,3174.32,36965.4,'{"3.6.0": ""}','{}','{"(budget)": 5, "(measured as)": "f7d4279917523434-c1d63b0a124b11f0"}','{"/tmp/program/shipped_kernels.py:row_sum": "9dbde925207d0d6b"}',8.0);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','72a15d303574fc77','2026-12-31T09:27:01+00:00','{"(dtypes)": "float32,float32", "(others)": "913a6b30", "(programs)": 1}',0,'shipped_kernels.negate','{"num_stages": 3, "num_warps": 4}',5,1169.59,1169.59,'{"3.6.0": ""}','{}','{"(budget)": 5, "(measured as)": "ac8080a24fee9827-8e00689f85083bdb"}','{"/tmp/program/shipped_kernels.py:negate": "93b007be57593a91"}',0.0);
CREATE INDEX by_magnitude ON winners (template, magnitude);
CREATE INDEX by_status ON measurements (template, status);
COMMIT;
