"""What the tables share."""

from sqlalchemy import Column, Integer, MetaData, Table

metadata = MetaData()

schema_version = Table("schema_version", metadata, Column("version", Integer, nullable=False))
