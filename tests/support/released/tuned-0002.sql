BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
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
	times_us JSON NOT NULL, compiled JSON DEFAULT '{}' NOT NULL, result_group VARCHAR DEFAULT '' NOT NULL, 
	PRIMARY KEY (gpu, workload, template, config, fingerprint, triton)
);
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','0fd42eabed3fb58c','2026-12-29T12:04:48+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 8}','ok','','[13961.740000013378]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','99e7e7ba1495a433','2026-12-29T12:04:49+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 4}','ok','','[92498.18600000026]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','6f769d7352b8a584','2026-12-29T12:04:49+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": true, "rows": 64, "shifted": true, "stages": 2, "warps": 4}','ok','','[41077.35499997034]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','acb89af5282fcb07','2026-12-29T12:04:49+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "cublas", "stages": 3, "tokens": 128}','ok','','[3085.9159999749863]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','acb89af5282fcb07','2026-12-29T12:04:49+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "triton", "stages": 3, "tokens": 128}','ok','','[14210.366999975577]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','0fd42eabed3fb58c','2026-12-29T12:04:49+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 16}','ok','','[13640.638000026684]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','99e7e7ba1495a433','2026-12-29T12:04:49+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 8}','ok','','[68479.45799995614]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','6f769d7352b8a584','2026-12-29T12:04:49+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": false, "rows": 128, "shifted": false, "stages": 2, "warps": 8}','ok','','[29162.153000015678]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','66a7895d608d0e480264eedc71c0b117','2026-12-29T12:04:51+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "cudnn", "chunk": 16384}','ok','','[248908.65699995856]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','66a7895d608d0e480264eedc71c0b117','2026-12-29T12:04:51+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "kernel", "chunk": 16384}','ok','','[253268.7819999637]','{}','');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','c97b2911dcfd3d6b','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 64, "DEPTH": 64, "ROWS": 64, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[82058.31999998736]','{}','af5114b8759edcf9');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','c97b2911dcfd3d6b','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 64, "DEPTH": 64, "ROWS": 128, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[57200.36799993977]','{}','af5114b8759edcf9');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','c97b2911dcfd3d6b','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 128, "DEPTH": 64, "ROWS": 128, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','ok','','[41961.76400000695]','{}','af5114b8759edcf9');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','c97b2911dcfd3d6b','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 128, "DEPTH": 64, "ROWS": 128, "num_ctas": 1, "num_stages": 3, "num_warps": 8}','ok','','[40341.615999977876]','{}','af5114b8759edcf9');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','c97b2911dcfd3d6b','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 256, "DEPTH": 64, "ROWS": 128, "num_ctas": 1, "num_stages": 3, "num_warps": 8}','ok','','[23791.963000007854]','{}','af5114b8759edcf9');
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
INSERT INTO "plans" VALUES('cpu','3.6.0','2.13.0+cpu','4036cb09906f0478','2026-12-29T12:04:53+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense',0,'tiny',31039.2439,33360.4365);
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
	default_us FLOAT NOT NULL, confirmed JSON DEFAULT '{}' NOT NULL, compiled JSON DEFAULT '{}' NOT NULL, 
	PRIMARY KEY (gpu, workload, template)
);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','acb89af5282fcb07','2026-12-29T12:04:49+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "cublas", "stages": 3, "tokens": 128}',2,3032.52,3032.52,'{"3.6.0": ""}','{}');
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','0fd42eabed3fb58c','2026-12-29T12:04:49+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 8}',2,13308.88,13308.88,'{"3.6.0": ""}','{}');
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','99e7e7ba1495a433','2026-12-29T12:04:50+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 4}',2,67096.18,67096.18,'{"3.6.0": ""}','{}');
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','6f769d7352b8a584','2026-12-29T12:04:50+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": false, "rows": 128, "shifted": false, "stages": 2, "warps": 8}',2,28559.78,38417.69,'{"3.6.0": ""}','{}');
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','66a7895d608d0e48','2026-12-29T12:04:52+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "cudnn", "chunk": 16384}',2,248772.69,248772.69,'{"3.6.0": ""}','{}');
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','be35e4f4a008f476','2026-12-29T12:05:01+00:00','{"(dtypes)": "float16,float16,float16", "k": 150, "m": 150, "n": 150}',0,'matmul.matmul_kernel','{"COLUMNS": 256, "DEPTH": 64, "ROWS": 128, "num_ctas": 1, "num_stages": 3, "num_warps": 8}',5,23458.26,79627.13,'{"3.6.0": ""}','{}');
COMMIT;
