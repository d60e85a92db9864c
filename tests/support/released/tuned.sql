BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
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
	times_us JSON NOT NULL, 
	PRIMARY KEY (gpu, workload, template, config, fingerprint, triton)
);
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','81c520a690950c89','2026-12-25T17:02:14+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 4}','ok','','[524718.0090000257]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','498ec666c19c6b79','2026-12-25T17:02:14+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 8}','ok','','[76384.06799969744]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','0b2be1dbd9229759','2026-12-25T17:02:14+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "cublas", "stages": 3, "tokens": 128}','ok','','[29970.71199979473]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','0b2be1dbd9229759','2026-12-25T17:02:15+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "triton", "stages": 3, "tokens": 128}','ok','','[170738.64900021363]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','81c520a690950c89','2026-12-25T17:02:16+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 8}','ok','','[345935.68999980565]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','9c0298607e08058a','2026-12-25T17:02:19+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": true, "rows": 64, "shifted": true, "stages": 2, "warps": 4}','ok','','[326001.4610000326]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','498ec666c19c6b79','2026-12-25T17:02:19+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 16}','ok','','[32276.282000111678]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','9c0298607e08058a','2026-12-25T17:02:20+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": true, "rows": 64, "shifted": false, "stages": 3, "warps": 4}','ok','','[244826.27799989132]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','edbf8a911fa79333b0bf1d91f7394a0c','2026-12-25T17:02:28+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "cudnn", "chunk": 16384}','ok','','[2079687.579000165]');
INSERT INTO "measurements" VALUES('cpu','3.6.0','2.13.0+cpu','edbf8a911fa79333b0bf1d91f7394a0c','2026-12-25T17:02:32+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "kernel", "chunk": 16384}','ok','','[1864210.7989999205]');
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
INSERT INTO "plans" VALUES('cpu','3.6.0','2.13.0+cpu','2c192f5543736658','2026-12-25T17:02:38+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense',0,'tiny',146300.4341,126200.5141);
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
	default_us FLOAT NOT NULL, 
	PRIMARY KEY (gpu, workload, template)
);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','0b2be1dbd9229759','2026-12-25T17:02:15+00:00','{"dtype": "float32", "hidden": 128, "mlp": 256, "phase": "prefill", "tokens": 64}',0,'gate_up','{"band": 16, "columns": 256, "depth": 64, "product": "cublas", "stages": 3, "tokens": 128}',2,33481.75,33481.75);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','81c520a690950c89','2026-12-25T17:02:18+00:00','{"dtype": "float32", "head_dim": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'rope_cis','{"tokens": 2, "warps": 8}',2,198014.87,277905.22);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','498ec666c19c6b79','2026-12-25T17:02:20+00:00','{"dtype": "float32", "hidden": 128, "phase": "prefill", "tokens": 64}',0,'rms_norm','{"tokens": 2, "warps": 16}',2,36941.59,312847.91);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','9c0298607e08058a','2026-12-25T17:02:24+00:00','{"dtype": "float32", "head_dim": 64, "keys": 64, "kv_heads": 2, "phase": "prefill", "q_heads": 8, "tokens": 64}',0,'dense','{"kernel": "triton", "q_in_registers": true, "rows": 64, "shifted": true, "stages": 2, "warps": 4}',2,271572.42,271572.42);
INSERT INTO "winners" VALUES('cpu','3.6.0','2.13.0+cpu','edbf8a911fa79333','2026-12-25T17:02:34+00:00','{"batch": 1, "dtype": "float32", "head_dim": 64, "hidden": 128, "keys": 64, "kv_heads": 2, "mlp": 256, "phase": "prefill", "q_heads": 8, "queries": 64}',0,'dense_schedule','{"attention": "kernel", "chunk": 16384}',2,1138475.36,1191965.92);
COMMIT;
